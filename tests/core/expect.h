// The C++ tests are plain programs, so that `make test` needs no system package.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string_view>

#define EXPECT(...)                                                          \
  do {                                                                       \
    if (!(__VA_ARGS__)) {                                                    \
      std::printf("%s:%d: expected %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::exit(1);                                                          \
    }                                                                        \
  } while (false)

template <class Error, class Body>
bool throws(std::string_view message, const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    return std::string_view(error.what()).find(message) != std::string_view::npos;
  }
  return false;
}
