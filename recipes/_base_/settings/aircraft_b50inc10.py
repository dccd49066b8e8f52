_base_ = "aircraft_b0inc10.py"
scenario = dict(base=50)
