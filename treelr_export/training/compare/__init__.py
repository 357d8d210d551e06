"""Train LR, trees and GBDT+LR models on one split of a table, and report them side by side."""
