"""`farstep run`: takes over the frameworks of a script that does not import Farstep.

The command puts startup/ on PYTHONPATH and replaces itself with the script's Python. That one, and
each that it starts, then runs startup/sitecustomize.py, which waits for a framework's import.
"""
