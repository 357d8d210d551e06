"""The preprocessing steps before the trees or the head, each read as a function of single input columns.

- `transform`: the entry point. Dispatches on a step's class, and opens Pipeline, ColumnTransformer and FeatureUnion.
- `scalers`: monotone transforms, such as scalers, binning and `numpy.log1p`.
- `imputers`: SimpleImputer and MissingIndicator.
- `encoders`: OneHotEncoder, OrdinalEncoder and TargetEncoder.
- `leaves`: steps that output leaves, which are RandomTreesEmbedding and user code around an ensemble's `apply`.
"""
