"""Parts that were saved side by side, with no record of how they fit together.

parts.py       find the trees, encoders and head in a tuple, dict or object
spec.py        the text of `--layout`
compose.py     put the parts together in one layout
dummies.py     a head whose `get_dummies` column names record the layout
candidates.py  every layout that could be right
select.py      choose among them, with scores from the user's code
"""
