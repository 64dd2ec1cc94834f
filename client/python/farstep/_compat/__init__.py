"""Every use of another project's private names, every class swap and every walk of the stack.

`features` lists the names and checks that they exist. tools/check_private_names.py refuses them
anywhere else in the package.
"""
