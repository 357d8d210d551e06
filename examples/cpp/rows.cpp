#include "rows.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <stdexcept>

namespace {

std::vector<std::string> split(std::string line) {
  if (!line.empty() && line.back() == '\r') line.pop_back();
  std::vector<std::string> cells(1);
  for (const char c : line) {
    if (c == '\t') {
      cells.emplace_back();
    } else {
      cells.back().push_back(c);
    }
  }
  return cells;
}

std::size_t place_of(const std::string& name, const std::vector<std::string>& header) {
  const auto found = std::find(header.begin(), header.end(), name);
  if (found == header.end()) throw std::runtime_error("The rows have no column '" + name + "'");
  return found - header.begin();
}

double number(const std::string& cell, const std::string& name) {
  char* end = nullptr;
  const double value = std::strtod(cell.c_str(), &end);  // std::stod refuses subnormal numbers
  if (*end) throw std::runtime_error("Column '" + name + "' holds '" + cell + "', which is not a number");
  return value;
}

std::int64_t id(const std::string& cell, const std::string& name) {
  const auto value = treelr::integer_id(cell);
  if (value == treelr::kUnseenId) {
    throw std::runtime_error("Column '" + name + "' holds '" + cell + "', which is not an integer ID. Use --ids text");
  }
  return value;
}

}  // namespace

std::vector<treelr::Record> read_records(const std::filesystem::path& path, const treelr::Layout& layout) {
  std::ifstream file(path);
  std::string line;
  if (!std::getline(file, line)) throw std::runtime_error("Cannot read " + path.string());
  const auto header = split(line);
  std::map<std::string, std::size_t> numbers, text, ids;
  for (const auto& name : layout.numbers) numbers[name] = place_of(name, header);
  for (const auto& name : layout.text) text[name] = place_of(name, header);
  for (const auto& name : layout.ids) ids[name] = place_of(name, header);

  std::vector<treelr::Record> records;
  while (std::getline(file, line)) {
    const auto cells = split(line);
    if (cells.size() != header.size()) {
      throw std::runtime_error("Row " + std::to_string(records.size() + 1) + " does not have one cell for each column");
    }
    auto& record = records.emplace_back();
    for (const auto& [name, place] : numbers) {
      if (!cells[place].empty()) record.numbers[name] = number(cells[place], name);
    }
    for (const auto& [name, place] : text) record.text[name] = cells[place];
    for (const auto& [name, place] : ids) record.ids[name] = id(cells[place], name);
  }
  if (records.empty()) throw std::runtime_error(path.string() + " holds no rows");
  return records;
}

treelr::Batch make_batch(const std::vector<treelr::Record>& records, const treelr::Layout& layout, std::size_t first,
                         std::size_t size) {
  treelr::Batch batch;
  for (auto row = first; row < first + size; ++row) append_by_name(records[row % records.size()], layout, batch);
  return batch;
}

void write_scores(const std::filesystem::path& path, const treelr::Scores& scores) {
  std::ofstream file(path);
  file.precision(9);
  for (std::size_t index = 0; index < scores.values.size(); ++index) {
    file << scores.values[index] << ((index + 1) % scores.model->width ? '\t' : '\n');
  }
  if (!file.flush()) throw std::runtime_error("Cannot write " + path.string());
}
