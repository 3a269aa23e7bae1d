# Select with: data/source=portal_sequence. The table source, with Portal's sequence task while path is unset.
defaults:
  - table
  - _self_

portal: sequence
