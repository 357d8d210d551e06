// Scores a file of rows, and prints the latency of a call.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <future>
#include <sstream>
#include <stdexcept>
#include <thread>

#include "rows.h"
#include "scorer.h"

namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr const char* kUsage =
    "Usage: score MODEL.onnx ROWS.tsv [--output SCORES.tsv] [--kernel LIBRARY] [--batch 1,16] [--threads 1]\n"
    "             [--seconds 1] [--swaps 0] [--ids text]\n"
    "With --ids int it supplies the columns of X_int as integers.\n"
    "With --swaps N it keeps scoring until it has swapped in N new versions of MODEL.onnx.";
constexpr std::size_t kMaxSamples = 1'000'000;  // a thread

std::map<std::string, std::string> parse_options(int argc, char** argv) {
  std::map<std::string, std::string> options = {{"--output", ""},   {"--kernel", ""},   {"--batch", "1"},
                                                {"--threads", "1"}, {"--seconds", "1"}, {"--swaps", "0"},
                                                {"--ids", "text"}};
  if (argc < 3 || argc % 2 == 0) throw std::invalid_argument(kUsage);
  for (int at = 3; at < argc; at += 2) {
    if (!options.count(argv[at])) throw std::invalid_argument(kUsage);
    options[argv[at]] = argv[at + 1];
  }
  if (options["--ids"] != "text" && options["--ids"] != "int") throw std::invalid_argument(kUsage);
  return options;
}

int at_least(int least, const std::string& text) {
  int value = 0;
  if (!(std::istringstream(text) >> value) || value < least) throw std::invalid_argument(kUsage);
  return value;
}

void describe(const char* event, const treelr::ModelInfo& info) {
  std::printf("%s model=%.12s engine=%s golden_rows=%zu\n", event, info.hash.c_str(), info.engine.c_str(),
              info.golden_rows);
  std::fflush(stdout);
}

// Looks at the file once. treelr-export replaces it in one step, so it is never seen half written.
bool swap_if_changed(treelr::Scorer& scorer, const fs::path& model, fs::file_time_type& seen) {
  std::error_code absent;
  const auto written = fs::last_write_time(model, absent);
  if (absent || written == seen) return false;
  seen = written;
  try {
    scorer.swap(model);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "Keeping the old model: %s\n", error.what());
    return false;
  }
  describe("swapped", *scorer.info());
  return true;
}

// The microseconds of the latest calls, each with other rows than the one before.
std::vector<double> keep_scoring(const treelr::Scorer& scorer, const std::vector<treelr::Batch>& batches,
                                 const std::atomic<bool>& stop) {
  std::vector<double> micros;
  for (std::size_t call = 0; call == 0 || !stop; ++call) {
    const auto start = Clock::now();
    scorer.score(batches[call % batches.size()]);
    const double taken = std::chrono::duration<double, std::micro>(Clock::now() - start).count();
    micros.resize(std::min(call + 1, kMaxSamples));
    micros[call % kMaxSamples] = taken;
  }
  return micros;
}

// Scores on several threads for as long as `meanwhile` runs, which must not throw.
std::vector<double> under_load(const treelr::Scorer& scorer, const std::vector<treelr::Batch>& batches, int threads,
                               const std::function<void()>& meanwhile) {
  std::atomic<bool> stop = false;
  std::vector<std::future<std::vector<double>>> workers;
  const auto work = [&] { return keep_scoring(scorer, batches, stop); };
  while (threads--) workers.push_back(std::async(std::launch::async, work));
  meanwhile();
  stop = true;
  std::vector<double> micros;
  for (auto& worker : workers) {
    const auto some = worker.get();
    micros.insert(micros.end(), some.begin(), some.end());
  }
  std::sort(micros.begin(), micros.end());
  return micros;
}

void run(int argc, char** argv) {
  auto options = parse_options(argc, argv);
  const fs::path model = argv[1];
  const int threads = at_least(1, options["--threads"]);
  const std::chrono::duration<double> seconds(std::atof(options["--seconds"].c_str()));
  int swaps = at_least(0, options["--swaps"]);

  auto seen = fs::last_write_time(model);
  treelr::Options settings;
  settings.kernel_library = options["--kernel"];
  settings.int_ids = options["--ids"] == "int";
  treelr::Scorer scorer(model, settings);
  describe("loaded", *scorer.info());
  const auto records = read_records(argv[2], scorer.layout());

  std::istringstream sizes(options["--batch"]);
  for (std::string text; std::getline(sizes, text, ',');) {
    const std::size_t size = at_least(1, text);
    std::vector<treelr::Batch> batches;
    for (std::size_t first = 0; first < records.size(); first += size) {
      batches.push_back(make_batch(records, scorer.layout(), first, size));
    }
    under_load(scorer, batches, threads, [&] { std::this_thread::sleep_for(seconds / 4); });  // warm up
    const auto micros = under_load(scorer, batches, threads, [&] {
      for (const auto start = Clock::now(); swaps > 0 || Clock::now() - start < seconds;) {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        if (swaps > 0 && swap_if_changed(scorer, model, seen)) --swaps;
      }
    });
    std::printf("timed batch=%zu threads=%d calls=%zu p50_us=%.2f p99_us=%.2f\n", size, threads, micros.size(),
                micros[micros.size() / 2], micros[micros.size() * 99 / 100]);
  }
  if (const fs::path output = options["--output"]; !output.empty()) {
    if (fs::exists(output) && (fs::equivalent(output, model) || fs::equivalent(output, argv[2]))) {
      throw std::invalid_argument("--output names one of the inputs");
    }
    write_scores(output, scorer.score(make_batch(records, scorer.layout(), 0, records.size())));
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
