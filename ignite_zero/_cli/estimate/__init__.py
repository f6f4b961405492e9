"""``ignite-zero estimate``: will a model fit, and with which settings?"""
