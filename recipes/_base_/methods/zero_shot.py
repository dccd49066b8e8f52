method = dict(type="ZeroShot")
