"""One module for each framework, and their helpers. `_install._Adapter` says what each has."""
