// Files of rows and scores, for the example program.
#pragma once

#include "scorer.h"

// A UTF-8 file of tab-separated cells under a line of column names. An empty cell is missing.
std::vector<treelr::Record> read_records(const std::filesystem::path& path, const treelr::Layout& layout);

// `size` records from `first` on, starting over at the end.
treelr::Batch make_batch(const std::vector<treelr::Record>& records, const treelr::Layout& layout, std::size_t first,
                         std::size_t size);

void write_scores(const std::filesystem::path& path, const treelr::Scores& scores);
