cer: true
