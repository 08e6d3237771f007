"""Where metrics go. Each name in `trainer.logger` has a module here, imported only when it is asked for."""
