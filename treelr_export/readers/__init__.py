"""Fitted models of other libraries, read into the one model of `treelr_export.model`."""
