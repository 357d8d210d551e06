#include "scorer.h"

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>

namespace treelr {
namespace {

using nlohmann::json;
using Names = std::vector<std::string>;

constexpr int kFormatVersion = 2, kGoldenVersion = 1;

// Never destroyed, so that it outlives every Scorer, including one held in a static.
Ort::Env& environment() {
  static auto* env = new Ort::Env(ORT_LOGGING_LEVEL_ERROR, "treelr");
  return *env;
}

// One read, so that the graph, its columns and its golden rows all come from the same version of the file.
std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("Cannot read " + path.string());
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return bytes.str();
}

Ort::SessionOptions session_options(const Options& options) {
  environment();
  Ort::SessionOptions result;
  result.SetIntraOpNumThreads(options.threads_per_call);
  if (!options.kernel_library.empty()) {
    result.RegisterCustomOpsLibrary(std::filesystem::absolute(options.kernel_library).c_str());
  }
  return result;
}

Ort::Session open_session(const std::string& bytes, const Ort::SessionOptions& options) {
  return Ort::Session(environment(), bytes.data(), bytes.size(), options);
}

// Where each of the model's columns stands among the service's.
std::vector<std::size_t> places(const Names& wanted, const Names& supplied, const std::string& kind) {
  std::vector<std::size_t> result;
  for (const auto& name : wanted) {
    const auto found = std::find(supplied.begin(), supplied.end(), name);
    if (found == supplied.end()) {
      throw std::runtime_error("The model needs the " + kind + " column '" + name + "', which the service lacks");
    }
    result.push_back(found - supplied.begin());
  }
  return result;
}

}  // namespace

void append_by_name(const Record& record, const Layout& layout, Batch& batch) {
  for (const auto& name : layout.numbers) {
    const auto cell = record.numbers.find(name);
    batch.numbers.push_back(cell == record.numbers.end() ? std::numeric_limits<double>::quiet_NaN() : cell->second);
  }
  for (const auto& name : layout.text) {
    const auto cell = record.text.find(name);
    batch.text.push_back(cell == record.text.end() ? "" : cell->second);
  }
  ++batch.rows;
}

class Scorer::Model {
 public:
  Model(const std::filesystem::path& path, const Options& options)
      : options_(session_options(options)), session_(open_session(read_file(path), options_)) {
    const json format = metadata_json("treelr.format"), inputs = metadata_json("treelr.inputs");
    if (format.is_null()) throw std::runtime_error(path.string() + " was not written by treelr-export");
    if (format.at("version") > kFormatVersion) throw std::runtime_error("The model's format is newer than this code");

    const Layout own{inputs.at("X").get<Names>(), inputs.value("X_text", Names{})};
    layout = options.layout.value_or(own);
    numbers_ = places(own.numbers, layout.numbers, "numeric");
    text_ = places(own.text, layout.text, "text");
    float64_ = session_.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetElementType() ==
               ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE;

    info->hash = metadata_json("treelr.source").value("hash", "");
    info->engine = runs_on_kernel() ? "kernel" : "onnxruntime";
    for (const auto& label : metadata_json("treelr.classes")) {
      info->classes.push_back(label.is_string() ? label.get<std::string>() : label.dump());
    }
    info->width = session_.GetOutputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape().at(1);
    info->golden_rows = check_golden_rows(options.append);
  }

  std::vector<float> score(const Batch& batch) const {
    if (batch.numbers.size() != batch.rows * layout.numbers.size() ||
        batch.text.size() != batch.rows * layout.text.size()) {
      throw std::invalid_argument("The batch does not hold one value for each row and column of the layout");
    }
    if (batch.rows == 0) return {};
    return float64_ ? run<double>(batch) : run<float>(batch);
  }

  Layout layout;
  const std::shared_ptr<ModelInfo> info = std::make_shared<ModelInfo>();

 private:
  template <typename Number>
  std::vector<float> run(const Batch& batch) const {
    std::vector<Number> numbers(batch.rows * numbers_.size());
    auto* cell = numbers.data();
    for (std::size_t row = 0; row < batch.rows; ++row) {
      const double* supplied = batch.numbers.data() + row * layout.numbers.size();
      for (const auto place : numbers_) *cell++ = static_cast<Number>(supplied[place]);
    }
    std::vector<float> scores(batch.rows * info->width);
    Ort::Value inputs[] = {view(numbers, batch.rows), text_.empty() ? Ort::Value(nullptr) : text_tensor(batch)};
    Ort::Value output = view(scores, batch.rows);
    const char* input_names[] = {"X", "X_text"};
    const char* output_name = info->classes.empty() ? "prediction" : "probabilities";
    session_.Run(Ort::RunOptions(nullptr), input_names, inputs, text_.empty() ? 1 : 2, &output_name, &output, 1);
    return scores;
  }

  template <typename Number>
  Ort::Value view(std::vector<Number>& cells, std::size_t rows) const {
    const std::int64_t shape[] = {static_cast<std::int64_t>(rows), static_cast<std::int64_t>(cells.size() / rows)};
    return Ort::Value::CreateTensor<Number>(memory_, cells.data(), cells.size(), shape, 2);
  }

  Ort::Value text_tensor(const Batch& batch) const {
    const std::int64_t shape[] = {static_cast<std::int64_t>(batch.rows), static_cast<std::int64_t>(text_.size())};
    Ort::AllocatorWithDefaultOptions allocator;
    auto tensor = Ort::Value::CreateTensor(allocator, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING);
    for (std::size_t row = 0, index = 0; row < batch.rows; ++row) {
      for (const auto place : text_) {
        const std::string& label = batch.text[row * layout.text.size() + place];
        std::copy(label.begin(), label.end(), tensor.GetResizedStringTensorElementBuffer(index++, label.size()));
      }
    }
    return tensor;
  }

  std::string metadata(const char* key) const {
    Ort::AllocatorWithDefaultOptions allocator;
    const auto value = session_.GetModelMetadata().LookupCustomMetadataMapAllocated(key, allocator);
    return value ? value.get() : "";
  }

  json metadata_json(const char* key) const {
    const std::string text = metadata(key);
    return text.empty() ? json() : json::parse(text);
  }

  // onnxruntime falls back to standard operators without a word, so the file holds a tiny model that tells.
  bool runs_on_kernel() const {
    const std::string hex = metadata("treelr.probe");
    if (hex.empty()) return false;
    std::string bytes;
    for (std::size_t at = 0; at < hex.size(); at += 2) {
      bytes.push_back(static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16)));
    }
    auto probe = open_session(bytes, options_);
    const char* name = "kernel";
    return *probe.Run(Ort::RunOptions(nullptr), nullptr, nullptr, 0, &name, 1).at(0).GetTensorData<float>() == 1;
  }

  std::size_t check_golden_rows(const Append& append) const {
    const json golden = metadata_json("treelr.golden");
    if (golden.is_null()) return 0;
    if (golden.at("version") > kGoldenVersion) throw std::runtime_error("The golden rows are newer than this code");
    const json& rows = golden.at("rows");
    Record record;
    Batch batch;
    for (const json& row : rows) {  // each holds the values that differ from the row before
      for (const auto& [name, cell] : row.at("set").items()) {
        record.numbers.erase(name);
        record.text.erase(name);
        if (cell.is_number()) record.numbers[name] = cell.get<double>();
        if (cell.is_string()) record.text[name] = cell.get<std::string>();
      }
      append(record, layout, batch);
    }
    const std::vector<float> scores = score(batch);
    for (std::size_t index = 0; index < rows.size(); ++index) {
      const json& row = rows[index];
      const double found = scores.at(index * info->width + row.at("output").get<std::size_t>());
      if (!(std::abs(found - row.at("score").get<double>()) <= row.at("tolerance").get<double>())) {
        throw std::runtime_error("Golden row " + std::to_string(index) + " scores " + json(found).dump() + ", not " +
                                 row.at("score").dump() + ". Check the order, type and missing values of the " +
                                 "columns. The row sets " + row.at("set").dump().substr(0, 300));
      }
    }
    return rows.size();
  }

  Ort::SessionOptions options_;  // holds the kernel library, so it must outlive the session
  mutable Ort::Session session_;
  Ort::MemoryInfo memory_ = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  std::vector<std::size_t> numbers_, text_;
  bool float64_ = false;
};

Scorer::Scorer(const std::filesystem::path& model, Options options)
    : options_(std::move(options)), model_(std::make_shared<const Model>(model, options_)) {
  options_.layout = model_->layout;
}

Scores Scorer::score(const Batch& batch) const {
  const auto model = current();
  return {model->score(batch), model->info};
}

void Scorer::swap(const std::filesystem::path& path) {
  auto model = std::make_shared<const Model>(path, options_);
  const auto served = info();
  if (model->info->classes != served->classes || model->info->width != served->width) {
    throw std::runtime_error("The new model has other classes or outputs than the one being served");
  }
  const std::lock_guard lock(mutex_);
  model_.swap(model);
}

std::shared_ptr<const ModelInfo> Scorer::info() const { return current()->info; }

std::shared_ptr<const Scorer::Model> Scorer::current() const {
  const std::lock_guard lock(mutex_);
  return model_;
}

}  // namespace treelr
