_base_ = "area_table1.py"
dataset = dict(type="Food")
scenario = dict(increment=10)
