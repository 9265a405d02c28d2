// Fills an operator's struct from the named arguments of a C call.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "polykern/c_api.h"
#include "polykern/plan.h"
#include "runtime/text.h"

namespace polykern::c_api {

template <class Field>
constexpr bool kIsTensor = std::is_base_of_v<TensorView, Field>;

template <class Field>
constexpr PolykernKind kind_of() {
  if constexpr (kIsTensor<Field>) {
    return Field::written ? POLYKERN_OUTPUT : POLYKERN_INPUT;
  } else if constexpr (requires { typename Field::value_type; }) {
    return kind_of<typename Field::value_type>();
  } else if constexpr (std::is_same_v<Field, bool>) {
    return POLYKERN_BOOL;
  } else {
    return std::is_integral_v<Field> ? POLYKERN_INT : POLYKERN_FLOAT;
  }
}

/// One member of an operator's struct, without its type.
struct Member {
  PolykernParameter parameter;
  TensorView* tensor;
  void* address;
  void (*set)(void* address, const PolykernArgument&);
};

/// In the order of `fields()`.
template <class Op>
std::vector<Member> members_of(Op& op) {
  static const std::vector<std::string> names = split_field_names(Op::field_names);
  std::vector<Member> members;
  const auto add = [&]<class Field>(Field& field) {
    Member member{{names[members.size()].c_str(), kind_of<Field>(), true}, nullptr, &field};
    if constexpr (kIsTensor<Field>) {
      member.parameter.optional = Field::optional, member.tensor = &field;
    } else {
      member.set = [](void* address, const PolykernArgument& argument) {
        if constexpr (kind_of<Field>() == POLYKERN_FLOAT) {
          *static_cast<Field*>(address) = argument.value.number;
        } else {
          *static_cast<Field*>(address) = argument.value.integer;
        }
      };
    }
    members.push_back(member);
  };
  std::apply([&](auto&... field) { (add(field), ...); }, op.fields());
  return members;
}

/// A tensor of the call, and the member that stands for it.
struct Bound {
  const char* name;
  DLTensor* given;
  TensorView* view;
};

/// Sets the members that the call names, and returns its tensors. An unknown size becomes
/// `stand_in`, and an output that asks for a description becomes a wanted one. Without a stand-in,
/// both are errors.
std::vector<Bound> read_arguments(const PolykernCall& call, std::span<const Member> members,
                                  std::optional<int64_t> stand_in);

/// Writes out a description that was made with two stand-ins. What differs is unknown.
void merge_descriptions(const TensorView& first, const TensorView& second, DLTensor& output);

}  // namespace polykern::c_api
