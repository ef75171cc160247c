"""What the engine remembers. These structs are also the stored state: add fields, never rename."""
