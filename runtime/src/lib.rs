//! A graph engine whose results do not depend on threads, processes or vector width.
