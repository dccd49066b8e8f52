_base_ = "mtil_order1.py"
scenario = dict(
    order=[
        "cars",
        "food",
        "mnist",
        "pets",
        "flowers",
        "sun",
        "aircraft",
        "caltech101",
        "dtd",
        "eurosat",
        "cifar100",
    ]
)
