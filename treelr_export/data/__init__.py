"""Input data and output tables: from a caller's object or a file to `Rows`, and back.

frames        arrays and data frames in memory, to and from `Rows`; imports no table library
in_place      a table's columns in the forms that the kernel reads without a copy
records       rows that each carry their names, such as dicts and named tuples
values        a column of values in memory to numbers or categories
column_names  matching a model's column names to a table's
table_source  the files that make up one table: paths, globs, folders and standard input
tables        `open_table`, the one reader of table files; it streams typed columns
table_parts   each file's format, and the columns of several files lined up by name
stored        what the formats have in common: decompressing, decoding, and blocks of rows
dialect       the separator, title and header of a CSV or TSV file
delimited     CSV and TSV: bytes to columns of text
parquet       Parquet, and partition columns
json_lines    JSON Lines
libsvm        LibSVM text
cells         columns of text to numbers and categories, whichever format they came from
times         columns of text to timestamps
model_rows    a table file as a model's input `Rows`
model_files   recognising a saved model, and the default name of its ONNX file
scores        the file of expected scores that `--expect` names
writer        CSV, TSV and Parquet output
overwrite     which existing file an output may replace
atomic        replacing a file atomically
"""
