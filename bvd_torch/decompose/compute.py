from .call import decompose as decompose
