#pragma once

/// What these headers declare is all that the library exports.
#define POLYKERN_PUBLIC [[gnu::visibility("default")]]
