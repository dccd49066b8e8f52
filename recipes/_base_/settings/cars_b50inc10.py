_base_ = "cars_b0inc10.py"
scenario = dict(base=50)
