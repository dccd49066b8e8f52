_base_ = "cub_b0inc20.py"
scenario = dict(base=100)
