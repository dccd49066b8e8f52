_base_: ../../fresh_cl/mtil_order1.py
