// For LD_PRELOAD: says when anything in the process looks for ONNX Runtime's telemetry switch in the environment.
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <unistd.h>

char *getenv(const char *name) {
  if (strcmp(name, "ORT_DISABLE_TELEMETRY") == 0) fputs("the environment was asked\n", stderr);
  const size_t length = strlen(name);
  for (char **each = environ; *each; each++) {
    if (strncmp(*each, name, length) == 0 && (*each)[length] == '=') return *each + length + 1;
  }
  return NULL;
}
