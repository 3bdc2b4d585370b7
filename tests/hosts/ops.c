// A plug-in for the tests. Echo gives back its input; Faulty goes wrong in the way that its input's value chooses.
#include <oarlock.h>
#include <stdlib.h>

static int number(const oarlock_op_api *api, oarlock_op_setup *setup, const char *key, int otherwise) {
  const char *text = api->parameter(setup, key);
  return text ? atoi(text) : otherwise;
}

static oarlock_error *create(void *user, const oarlock_op_api *api, oarlock_op_setup *setup, void **state) {
  (void)user, (void)state;
  const int64_t shape[2] = {number(api, setup, "rows", -1), 1};
  oarlock_tensor_info info = {.name = "x", .shape = shape};
  info.type = (oarlock_type)number(api, setup, "type", OARLOCK_FP32);
  info.rank = number(api, setup, "rank", 2);
  info.lod_levels = (size_t)number(api, setup, "lod", 0);
  if (api->parameter(setup, "refuse")) return api->error_new(OARLOCK_CONFIG, api->node_name(setup));
  oarlock_error *error = api->add_input(setup, &info);
  info.name = "y";
  for (int count = number(api, setup, "outputs", 1); count > 0 && !error; count--)
    error = api->add_output(setup, &info);
  return error;
}

static oarlock_error *echo(void *state, const oarlock_op_api *api, oarlock_op_call *call, const oarlock_tensor *inputs,
                           size_t count) {
  (void)state;
  oarlock_tensor y = inputs[count - 1];
  y.name = "y";
  return api->set_output(call, &y);
}

static oarlock_error *faulty(void *state, const oarlock_op_api *api, oarlock_op_call *call,
                             const oarlock_tensor *inputs, size_t count) {
  const int64_t wide[2] = {1, 2}, vast[2] = {1LL << 46, 1};
  oarlock_tensor y = {.name = "y", .type = OARLOCK_FP32, .shape = inputs->shape, .rank = 2};
  void *memory;
  switch ((int)*(const float *)inputs->data) {
    case 1:
      return api->error_new(OARLOCK_INVALID_INPUT, "one is not allowed");
    case 2:
      return api->error_new(OARLOCK_ENGINE_BROKEN, "two broke it");
    case 3:
      return api->error_new(OARLOCK_OK, NULL);
    case 4:
      return NULL;
    case 5:
      y.name = "z";
      break;
    case 6:
      y.type = OARLOCK_INT32;
      break;
    case 7:
      y.shape = wide;
      break;
    case 8:
      y.shape = vast;
      break;
    case 9:
      y.data = inputs->data, y.size = 4000;
      return api->set_output(call, &y);
    case 10:
      api->error_free(echo(state, api, call, inputs, count));
      break;
    case 11:
      return api->set_output(call, NULL);
    case 12:
      return api->error_new(OARLOCK_OVERLOADED, "come back later");
  }
  return api->new_output(call, &y, &memory);
}

static const oarlock_op ops[] = {
    {.struct_size = sizeof ops[0], .type = "Echo", .create = create, .run = echo},
    {.struct_size = sizeof ops[0], .type = "Faulty", .create = create, .run = faulty},
};

const oarlock_op *oarlock_plugin_op(size_t index) { return index < 2 ? &ops[index] : NULL; }
