# The root of every config. Defaults live in the schema (`ftlaunch --help`); a recipe changes a few of them, and your
# own file and the command line change what is left.
defaults:
  - recipe: sft_lora
  - _self_
