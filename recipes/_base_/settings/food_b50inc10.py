_base_ = "food_b0inc10.py"
scenario = dict(base=50)
