// Reads the text that describes a call in a framework's graph. Saved models hold this text, so
// every version must stay readable. docs/development.md gives the format.
#pragma once

#include <locale.h>
#include <polykern/c_api.h>
#include <stdlib.h>

#include <sstream>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace polykern_native {

struct Error : std::runtime_error {
  PolykernStatus status;
  Error(PolykernStatus status, const std::string& message)
      : std::runtime_error(message), status(status) {}
};

/// Each adapter lists its framework's dtypes in this order.
constexpr struct {
  const char* name;
  DLDataType type;
} kDTypes[] = {{"float16", {kDLFloat, 16, 1}}, {"bfloat16", {kDLBfloat, 16, 1}},
               {"float32", {kDLFloat, 32, 1}}, {"float64", {kDLFloat, 64, 1}},
               {"int8", {kDLInt, 8, 1}},       {"uint8", {kDLUInt, 8, 1}},
               {"int32", {kDLInt, 32, 1}},     {"int64", {kDLInt, 64, 1}},
               {"bool", {kDLBool, 8, 1}}};
constexpr size_t kDTypeCount = sizeof kDTypes / sizeof kDTypes[0];

struct Tensor {
  void* data = nullptr;
  size_t dtype = 0;  // A place in kDTypes.
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // Empty if it is contiguous.

  size_t bytes() const {
    size_t bytes = kDTypes[dtype].type.bits / 8;
    for (const int64_t size : shape) bytes *= size;
    return bytes;
  }
};

class Description {
 public:
  static constexpr int kVersion = 1;

  /// One argument of the core's operator.
  struct Field {
    std::string name;
    PolykernArgument argument;
    enum { kNumber, kInput, kOutput } source;
    size_t index;
  };

  struct Output {
    /// The core makes it, or it is an input after the call, or a copy of another output.
    enum { kMade, kAlias, kCopy } source;
    size_t index;
    Tensor traced;
  };

  std::string operator_name;
  std::vector<Field> fields;
  std::vector<Output> outputs;
  /// If this is not empty, the call is an error with this message.
  std::string refusal;

  static const Description& of(const std::string& text) {
    // Two generations bound the memory, and keep what a call still refers to.
    thread_local std::unordered_map<std::string, Description> known, older;
    const auto found = known.find(text);
    if (found != known.end()) return found->second;
    if (known.size() >= 4096) older = std::exchange(known, {});
    return known.emplace(text, Description(text)).first->second;
  }

 private:
  explicit Description(const std::string& text) {
    std::istringstream records(text);
    std::string record;
    std::getline(records, record, ';');
    int version = 0;
    std::istringstream(record) >> version >> operator_name;
    if (version > kVersion) {
      throw Error(POLYKERN_VALUE_ERROR,
                  operator_name + ": a later polykern saved this model, in version " +
                      std::to_string(version) + " of the call's format. Upgrade polykern.");
    }
    if (version < 1) throw damaged(record);
    while (std::getline(records, record, ';'))
      if (!read(record)) throw damaged(record);
  }

  static Error damaged(const std::string& record) {
    return {POLYKERN_VALUE_ERROR, "polykern: a call's description is damaged at '" + record + "'"};
  }

  bool read(const std::string& record) {
    std::istringstream words(record);
    words.imbue(std::locale::classic());
    std::string kind;
    words >> kind;
    if (kind == "node") return true;
    if (kind == "refuse") return bool(std::getline(words >> std::ws, refusal));
    if (kind == "alias" || kind == "copy") {
      Output output{kind == "alias" ? Output::kAlias : Output::kCopy, 0, {}};
      return words >> output.index && add_output(output, words);
    }

    Field field{};
    words >> field.name;
    PolykernArgument& argument = field.argument;
    if (kind == "input" || kind == "written") {
      argument.kind = kind == "input" ? POLYKERN_INPUT : POLYKERN_OUTPUT;
      field.source = Field::kInput;
      words >> field.index;
    } else if (kind == "output") {
      argument.kind = POLYKERN_OUTPUT;
      field.source = Field::kOutput, field.index = outputs.size();
      fields.push_back(field);
      return add_output({Output::kMade, 0, {}}, words);
    } else if (kind == "bool" || kind == "int") {
      argument.kind = kind == "bool" ? POLYKERN_BOOL : POLYKERN_INT;
      words >> argument.value.integer;
    } else if (kind == "float") {
      // A stream would not read "inf".
      static const locale_t plain = newlocale(LC_NUMERIC_MASK, "C", nullptr);
      std::string number;
      char* end = nullptr;
      words >> number;
      argument.kind = POLYKERN_FLOAT;
      argument.value.number = strtod_l(number.c_str(), &end, plain);
      if (*end) return false;
    } else {
      return false;
    }
    fields.push_back(field);
    return !words.fail();
  }

  bool add_output(Output output, std::istringstream& words) {
    Tensor& traced = output.traced;
    std::string dtype;
    words >> dtype;
    while (traced.dtype < kDTypeCount && dtype != kDTypes[traced.dtype].name) ++traced.dtype;
    for (int64_t size; words >> size;) traced.shape.push_back(size);
    outputs.push_back(output);
    return traced.dtype < kDTypeCount && words.eof();
  }
};

}  // namespace polykern_native
