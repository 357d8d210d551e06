"""A forest as the tables of `treelr_export.kernel.format`."""
