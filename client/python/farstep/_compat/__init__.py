"""Every use of another project's private names, every class swap and every walk of the stack.

`features` lists the names and checks that they exist. tools/check_private_names.py refuses them
anywhere else in the package.

To use a private name, wrap it in a function here, and list it in `features`. A version that lacks
it is then refused at set-up. A private method that we override goes in `overrides`, whose test
checks its signature.
"""
