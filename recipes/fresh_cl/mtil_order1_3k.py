_base_ = "mtil_order1.py"
method = dict(fit=dict(steps=3000, epochs=300))
