"""Every detector against named near and far OOD sets, as in OpenOOD's protocols."""
