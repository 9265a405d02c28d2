// The C ABI, for every operator in `Operators`.
#include "c_api/arguments.h"
#include "polykern/polykern.h"
#include "runtime/no_memory.h"

namespace polykern::c_api {
namespace {

thread_local std::string last_error;

template <class Body>
PolykernStatus catching(const Body& body) noexcept {
  const auto fail = [](PolykernStatus status, const std::exception& error) {
    last_error = error.what();
    return status;
  };
  try {
    body();
    return POLYKERN_OK;
  } catch (const ValueError& error) {
    return fail(POLYKERN_VALUE_ERROR, error);
  } catch (const TypeError& error) {
    return fail(POLYKERN_TYPE_ERROR, error);
  } catch (const DeviceError& error) {
    return fail(POLYKERN_DEVICE_ERROR, error);
  } catch (const std::exception& error) {
    return fail(POLYKERN_OTHER_ERROR, error);
  }
}

/// Describes with two stand-ins for the unknown sizes. They stay apart under every division that a
/// shape makes.
template <class Op>
void describe(const PolykernCall& call) {
  Op first, second;
  const std::vector<Bound> tensors = read_arguments(call, members_of(first), 384);
  const std::vector<Bound> others = read_arguments(call, members_of(second), 768);
  describe_outputs(first);
  describe_outputs(second);
  for (const Bound& tensor : tensors) {
    if (*tensor.view) continue;
    throw ValueError(concat(Op::name, ": ", tensor.name,
                            " must be left out with these arguments, or be given its shape"));
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].given->ndim == POLYKERN_UNKNOWN)
      merge_descriptions(*tensors[i].view, *others[i].view, *tensors[i].given);
  }
}

Context context_of(const PolykernCall& call, const std::vector<Bound>& tensors) {
  return {.device = tensors.empty() ? DLDevice{kDLCPU, 0} : tensors[0].view->device,
          .stream = call.stream};
}

template <class Op>
size_t workspace_bytes(const PolykernCall& call) {
  Op op;
  const std::vector<Bound> tensors = read_arguments(call, members_of(op), {});
  for (const Bound& tensor : tensors) tensor.view->data = without_memory(tensor.view->data);
  const Context context = context_of(call, tensors);
  return Plan<Op>(op, context).workspace_bytes();
}

template <class Op>
void run(const PolykernCall& call, void* workspace, size_t bytes) {
  Op op;
  const Context context = context_of(call, read_arguments(call, members_of(op), {}));
  const Plan<Op> plan(op, context);
  if (bytes < plan.workspace_bytes()) {
    throw ValueError(
        concat(Op::name, ": workspace must hold ", plan.workspace_bytes(), " bytes, got ", bytes));
  }
  plan.run(workspace);
}

struct Entry {
  std::string_view name;
  std::vector<PolykernParameter> parameters;
  void (*describe)(const PolykernCall&);
  size_t (*workspace_bytes)(const PolykernCall&);
  void (*run)(const PolykernCall&, void*, size_t);
};

template <class Op>
Entry entry_of() {
  Op op;
  Entry entry{Op::name, {}, describe<Op>, workspace_bytes<Op>, run<Op>};
  for (const Member& member : members_of(op)) entry.parameters.push_back(member.parameter);
  return entry;
}

const std::vector<Entry>& entries() {
  static const std::vector<Entry> all = []<class... Op>(OperatorList<Op...>) {
    return std::vector<Entry>{entry_of<Op>()...};
  }(Operators{});
  return all;
}

const Entry& entry_for(const PolykernCall* call) {
  if (!call || !call->name) throw ValueError("call must name an operator, got NULL");
  const auto entry = std::ranges::find(entries(), std::string_view(call->name), &Entry::name);
  if (entry == entries().end())
    throw ValueError(concat("call must name one of polykern's operators, got ", call->name));
  return *entry;
}

}  // namespace
}  // namespace polykern::c_api

using namespace polykern::c_api;

int32_t polykern_abi_version() { return POLYKERN_ABI_VERSION; }

const PolykernOperator* polykern_operators(size_t* count) {
  static const std::vector<PolykernOperator> all = [] {
    std::vector<PolykernOperator> list;
    for (const Entry& entry : entries())
      list.push_back({entry.name.data(), entry.parameters.data(), entry.parameters.size()});
    return list;
  }();
  if (count) *count = all.size();
  return all.data();
}

PolykernStatus polykern_describe_outputs(const PolykernCall* call) {
  return catching([&] { entry_for(call).describe(*call); });
}

PolykernStatus polykern_workspace_bytes(const PolykernCall* call, size_t* bytes) {
  return catching([&] {
    if (!bytes) throw polykern::ValueError("bytes must point to a size_t, got NULL");
    *bytes = entry_for(call).workspace_bytes(*call);
  });
}

PolykernStatus polykern_run(const PolykernCall* call, void* workspace, size_t workspace_bytes) {
  return catching([&] { entry_for(call).run(*call, workspace, workspace_bytes); });
}

PolykernStatus polykern_wait(DLDevice device, void* stream) {
  return catching([&] { polykern::wait({.device = device, .stream = stream}); });
}

const char* polykern_last_error() { return last_error.c_str(); }
