// The op type Scale: "dollars" is "price" times the node's parameter `factor`.
#include <oarlock.h>
#include <stdlib.h>

static oarlock_error *create(void *user, const oarlock_op_api *api, oarlock_op_setup *setup, void **state) {
  (void)user;
  const char *text = api->parameter(setup, "factor");
  char *end = NULL;
  const float value = text ? strtof(text, &end) : 0;
  if (!text || end == text || *end) {
    return api->error_new(OARLOCK_CONFIG, "it needs a number, as in: params { key: \"factor\" value: \"1000\" }");
  }

  const int64_t shape[2] = {-1, 1};
  const oarlock_tensor_info price = {.name = "price", .type = OARLOCK_FP32, .rank = 2, .shape = shape};
  const oarlock_tensor_info dollars = {.name = "dollars", .type = OARLOCK_FP32, .rank = 2, .shape = shape};
  oarlock_error *error = api->add_input(setup, &price);
  if (!error) error = api->add_output(setup, &dollars);
  if (error) return error;

  float *factor = malloc(sizeof *factor);
  if (!factor) return api->error_new(OARLOCK_OP_FAILED, "out of memory");
  *factor = value;
  *state = factor;
  return NULL;
}

static oarlock_error *run(void *state, const oarlock_op_api *api, oarlock_op_call *call, const oarlock_tensor *inputs,
                          size_t input_count) {
  (void)input_count;
  const oarlock_tensor output = {.name = "dollars", .type = OARLOCK_FP32, .shape = inputs[0].shape, .rank = 2};
  void *memory;
  oarlock_error *error = api->new_output(call, &output, &memory);
  if (error) return error;

  const float *price = inputs[0].data, *factor = state;
  float *dollars = memory;
  for (int64_t row = 0; row < inputs[0].shape[0]; row++) {
    if (price[row] < 0) return api->error_new(OARLOCK_INVALID_INPUT, "a price is negative; check the features' scale");
    dollars[row] = price[row] * *factor;
  }
  return NULL;
}

static const oarlock_op scale = {
    .struct_size = sizeof scale, .type = "Scale", .create = create, .run = run, .destroy = free};

const oarlock_op *oarlock_plugin_op(size_t index) { return index == 0 ? &scale : NULL; }
