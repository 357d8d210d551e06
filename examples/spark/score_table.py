"""Score a Parquet table on Spark.

spark-submit examples/spark/score_table.py model.onnx rows.parquet scores.parquet --keep id
"""

import argparse
from collections.abc import Sequence

from pyspark.sql import SparkSession

from treelr_export.spark import score


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Score a Parquet table on Spark.")
    parser.add_argument("model", help="the exported file, on the driver's disk")
    parser.add_argument("rows", help="a Parquet file or folder")
    parser.add_argument("scores", help="the folder to write, which must not exist")
    parser.add_argument("--keep", nargs="+", help="columns to copy beside the scores (default: all)")
    arguments = parser.parse_args(argv)

    spark = SparkSession.builder.appName("treelr-export").getOrCreate()
    rows = spark.read.parquet(arguments.rows)
    score(rows, arguments.model, keep=arguments.keep).write.parquet(arguments.scores)


if __name__ == "__main__":
    main()
