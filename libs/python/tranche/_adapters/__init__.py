"""One module for each framework. `_install._Adapter` says what each has."""
