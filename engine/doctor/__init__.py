"""What `quickdit doctor` and the report node say of a machine."""
