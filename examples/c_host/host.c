// Prices one house: host conf/proj.conf
#include <oarlock.h>
#include <stdio.h>

int main(int argc, char **argv) {
  const float house[13] = {0.0137f,  -0.1136f, 0.2553f, -0.0692f, 0.0582f, -0.0727f, -0.1583f,
                           -0.0584f, 0.6283f,  0.4919f, 0.1856f,  0.0795f, -0.0332f};
  const int64_t shape[2] = {1, 13};
  oarlock_tensor x = {
      .name = "x", .type = OARLOCK_FP32, .shape = shape, .rank = 2, .data = house, .size = sizeof house};
  oarlock_request request = {.struct_size = sizeof request, .inputs = &x, .input_count = 1};
  oarlock_runtime *runtime = NULL;
  oarlock_response *response = NULL;
  const oarlock_tensor *price = NULL;

  oarlock_error *error = oarlock_runtime_open_file(argc > 1 ? argv[1] : "conf/proj.conf", NULL, &runtime);
  if (!error) error = oarlock_infer(runtime, &request, &response);
  if (!error) error = oarlock_response_find(response, "price", &price);
  if (!error) printf("price: %f\n", *(const float *)price->data);
  if (error) fprintf(stderr, "error: %s\n", oarlock_error_message(error));

  int failed = error != NULL;
  oarlock_error_free(error);
  oarlock_response_free(response);
  oarlock_runtime_free(runtime);
  return failed;
}
