_base_ = "ucf_b0inc10.py"
scenario = dict(base=50)
