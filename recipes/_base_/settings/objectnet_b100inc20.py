_base_ = "objectnet_b0inc20.py"
scenario = dict(base=100)
