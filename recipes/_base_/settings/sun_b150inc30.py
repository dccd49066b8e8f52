_base_ = "sun_b0inc30.py"
scenario = dict(base=150)
