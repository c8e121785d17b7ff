"""Operations on values in the source framework's layout. Each adds the nodes it needs to a `LayoutBuilder`."""
