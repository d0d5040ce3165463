image: {repository: toolway}
secret: {name: toolway}
