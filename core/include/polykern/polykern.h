#pragma once

#include "polykern/info.h"
#include "polykern/ops/rope.h"
#include "polykern/ops/wkv.h"

namespace polykern {

template <class... Ops>
struct OperatorList {};

/// Every operator. The bindings expose what is listed here.
using Operators = OperatorList<Wkv, WkvBackward, Rope>;

}  // namespace polykern
