"""Find the smallest table that stays within the loss limits, and report what it cost.

- `stages` has the steps that `fit.py` calls.
- `importance` ranks the possible changes, and `blind_spots` finds the features to protect.
- `rounds` tries recipes on the validation rows, and `verdict` tests the best on the test rows.
- `diagnostics` measures what is shown beside the verdict, and `final_quality` assembles it.
"""
