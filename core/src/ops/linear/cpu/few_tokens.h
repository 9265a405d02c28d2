#pragma once

namespace polykern::linear {

/// Up to so many tokens take a kernel of their own, whose workspace grows with them.
constexpr int kFewTokens = 12;

}  // namespace polykern::linear
