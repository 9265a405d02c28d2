#pragma once

/// What these headers declare is all that the library exports. Free functions repeat the mark of
/// their namespace, since Clang would not pass that on to their definitions.
#define POLYKERN_PUBLIC [[gnu::visibility("default")]]
