// Uses the example's Scorer as a service would. An empty KERNEL means stock onnxruntime.
//
//   driver score KERNEL (MODEL ROWS SCORES)...   a third of the rows one at a time, and the rest at once
//   driver fault KERNEL MODEL order|float32|type|rounded-id
//   driver swap KERNEL NUMBERS TEXT IDS ROWS (MODEL SCORES)...   one layout, as lists with commas, for every model
//   driver stress KERNEL MODEL_A MODEL_B ROWS CALLS
#include <atomic>
#include <cmath>
#include <fstream>
#include <iostream>
#include <sstream>
#include <thread>

#include "rows.h"

using treelr::Scorer;
using Arguments = std::vector<std::string>;

long resident_kb() {
  long pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * 4;
}

void score(const treelr::Options& options, const Arguments& files) {
  for (std::size_t at = 0; at < files.size(); at += 3) {
    const Scorer scorer(files[at], options);
    const auto records = read_records(files[at + 1], scorer.layout());
    treelr::Scores all{{}, scorer.info()};
    for (std::size_t first = 0, size; first < records.size(); first += size) {
      size = first < records.size() / 3 ? 1 : records.size() - first;
      const auto some = scorer.score(make_batch(records, scorer.layout(), first, size)).values;
      all.values.insert(all.values.end(), some.begin(), some.end());
    }
    write_scores(files[at + 2], all);
    std::cout << "scored engine=" << all.model->engine << "\n";
  }
}

Arguments names(const std::string& list) {
  Arguments result;
  std::istringstream stream(list);
  for (std::string name; std::getline(stream, name, ',');) result.push_back(name);
  return result;
}

void swap_through(treelr::Options options, const Arguments& rest) {
  options.layout = treelr::Layout{names(rest[0]), names(rest[1])};
  options.layout->ids = names(rest[2]);
  Scorer scorer(rest[4], options);
  const auto records = read_records(rest[3], scorer.layout());
  const auto batch = make_batch(records, scorer.layout(), 0, records.size());
  for (std::size_t at = 4; at < rest.size(); at += 2) {
    scorer.swap(rest[at]);
    write_scores(rest[at + 1], scorer.score(batch));
    std::cout << "scored engine=" << scorer.info()->engine << " golden_rows=" << scorer.info()->golden_rows << "\n";
  }
}

void fault(treelr::Options options, const std::string& model, const std::string& kind) {
  options.int_ids = true;
  options.layout = Scorer(model, options).layout();
  if (kind == "type") {
    options.layout->numbers.push_back(options.layout->text.back());
    options.layout->text.pop_back();
  }
  options.append = [&](const treelr::Record& record, const treelr::Layout& layout, treelr::Batch& batch) {
    append_by_name(record, layout, batch);
    const auto end = batch.numbers.end();
    if (kind == "order") std::swap(end[-1], end[-2]);
    if (kind == "float32") end[-1] = static_cast<float>(end[-1]);
    if (kind == "rounded-id") batch.ids.end()[-2] &= ~1;
  };
  const Scorer scorer(model, options);
}

void stress(const treelr::Options& options, const Arguments& files, long n_calls) {
  Scorer scorer(files[0], options);
  const auto records = read_records(files[2], scorer.layout());
  std::vector<treelr::Batch> batches;
  while (batches.size() < records.size()) batches.push_back(make_batch(records, scorer.layout(), batches.size(), 1));
  std::map<std::string, std::vector<float>> expected;
  for (int which : {0, 1}) {
    scorer.swap(files[which]);
    expected[scorer.info()->hash] = scorer.score(make_batch(records, scorer.layout(), 0, records.size())).values;
  }

  std::atomic<long> calls = 0, wrong = 0, on_first = 0;
  std::vector<std::thread> threads;
  while (threads.size() < 8) {
    threads.emplace_back([&] {
      for (long call; (call = calls++) < n_calls;) {
        const auto row = call % batches.size();
        const auto scores = scorer.score(batches[row]);
        const float* right = &expected.at(scores.model->hash)[row * scores.model->width];
        for (const float value : scores.values) wrong += !(std::abs(value - *right++) < 1e-6);
        on_first += scores.model->hash == expected.begin()->first;
      }
    });
  }
  long swaps = 0, early_kb = 0, late_kb = 0;
  while (calls < n_calls) {
    scorer.swap(files[swaps++ % 2]);
    long& peak = calls < n_calls / 2 ? early_kb : late_kb;
    peak = std::max(peak, resident_kb());
  }
  for (auto& thread : threads) thread.join();
  std::cout << "stressed wrong=" << wrong << " on_first=" << on_first << " swaps=" << swaps << " early_kb=" << early_kb
            << " late_kb=" << late_kb << "\n";
}

int main(int argc, char** argv) {
  const std::string mode = argv[1];
  const Arguments rest(argv + 3, argv + argc);
  treelr::Options options;
  options.kernel_library = argv[2];
  try {
    if (mode == "score") score(options, rest);
    if (mode == "swap") swap_through(options, rest);
    if (mode == "fault") fault(options, rest[0], rest[1]);
    if (mode == "stress") stress(options, rest, std::stol(rest[3]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 2;
  }
}
