"""These hold the promises to users of the first release, which `scripts/first-release` builds."""
