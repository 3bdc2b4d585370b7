#include "harness.hpp"

int main(int argc, char **argv) { scenarios.at(argv[1])(Flags(argv + 2, argv + argc)); }
