"""The loss, each parameter, each gradient and each module's output, step by step. It takes only the digests.

`writes` turns a batch's outputs into an array, `modules` picks those that leave a module, and `named` those that have a
name. `series` makes a `History` of them. `facts` states what that shows of the parameters, `jumps` finds a spike or the
start of a failure, and `summaries` keeps a little of each step whose events are dropped.
"""
